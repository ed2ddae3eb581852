-- The ledger is one sorted set, in the order of delivery. It holds each name at its latest
-- invalidation, and after each delivery a *position*: a member that never occurs again.
--
-- An entry carries the position that its loader saw before the load. It is valid while that position
-- is in the ledger and none of its names comes later. Trimming, eviction, a flush and a restore all
-- remove the position along with whatever else they remove, so they can only cause misses.

local ledger, state, marks = KEYS[1], KEYS[2], KEYS[3]
local operation, position = ARGV[1], ARGV[2]
local NAME, POSITION = 8, 12
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local function pieces(packed, width)
  local found = {}
  for i = 1, #packed, width do found[#found + 1] = packed:sub(i, i + width - 1) end
  return found
end

-- Lua can't unpack more than a few thousand values at once.
local function in_chunks(command, key, values)
  for i = 1, #values, 2000 do
    redis.call(command, key, unpack(values, i, math.min(i + 1999, #values)))
  end
end

local function words(text)
  local found = {}
  for word in text:gmatch('%S+') do found[#found + 1] = word end
  return found
end

local function head()
  local top = redis.call('ZRANGE', ledger, '-1', '-1', 'WITHSCORES')
  if top[1] and (#top[1] ~= POSITION or not top[2]:match('^%d+$')) then error('WRONGTYPE ledger') end
  return top[1], tonumber(top[2])
end

-- Takes the head's score, and returns the new head.
local function append(score, names, nonce, capacity)
  score = (score or 0) + 2
  local members, at = {}, string.format('%d', score - 1)
  for i = 1, #names, NAME do
    members[#members + 1] = at
    members[#members + 1] = names:sub(i, i + NAME - 1)
  end
  members[#members + 1] = string.format('%d', score)
  -- The time makes a repeated command yield a new position.
  members[#members + 1] = nonce .. struct.pack('I4', now % 2 ^ 32)
  in_chunks('ZADD', ledger, members)
  redis.call('ZREMRANGEBYRANK', ledger, '0', string.format('%d', -capacity - 1))
  return members[#members], score
end

local function keep_for_a_day()
  for i = 1, 3 do redis.call('EXPIRE', KEYS[i], 86400) end
end

-- The names after `position`: 0 if the ledger doesn't hold it, and 1 if there are too many.
local function missed()
  local since = redis.call('ZSCORE', ledger, position)
  if not since then return 0 end
  if redis.call('ZCOUNT', ledger, '(' .. since, '+inf') > 30000 then return 1 end
  local names = {}
  for _, member in ipairs(redis.call('ZRANGE', ledger, '(' .. since, '+inf', 'BYSCORE')) do
    if #member == NAME then names[#names + 1] = member end
  end
  return table.concat(names)
end

-- What a process at `position` needs to know. Takes the head and the names, if they are at hand.
local function report(top, score, names)
  if not top then top, score = head() end
  names = names or (top == position and '' or missed())
  local progress = redis.call('HMGET', state, 'watermark', 'cursor', 'newest')
  local watermark, cursor, newest = tonumber(progress[1]) or 0, progress[2] or '', progress[3] or ''
  return {top or '', score or 0, names, now, watermark, cursor, newest}
end

if operation == 'catch_up' then
  return report()
end

if operation == 'deliver' then
  local names, nonce, capacity, delivered = unpack(ARGV, 3)
  local previous, score = head()
  local top, new_score = append(score, names, nonce, capacity)
  -- Marks spare the drain a second delivery, and show it when the database has lost a commit.
  local waiting = redis.call('SCARD', marks)
  if waiting < 20000 then in_chunks('SADD', marks, words(delivered)) end
  -- Followers remember the newest, in case the database and Redis both lose it.
  local newest = delivered:match('(%S+)$', -21)
  if newest then redis.call('HSET', state, 'newest', newest) end
  if not previous or waiting == 0 or redis.call('PTTL', state) == -1 then keep_for_a_day() end
  return report(top, new_score, previous == position and names)
end

-- KEYS continue with a lease for each entry, then the entries themselves. In a cluster those live in
-- other slots, so the caller has read them, and passes each one's start with its time to live.
-- It stops short of the last keys rather than hold Redis up with a huge reply.
if operation == 'fetch' then
  local count, owner, lease_ms, min_ttl = tonumber(ARGV[3]), ARGV[4], ARGV[5], tonumber(ARGV[6])
  local function is_valid(blob)
    if #blob < POSITION + 2 then return false end
    local size = struct.unpack('>I2', blob, POSITION + 1)
    if size > 2000 then return false end
    local members = pieces(blob:sub(POSITION + 3, POSITION + 2 + size * NAME), NAME)
    local scores = redis.call('ZMSCORE', ledger, blob:sub(1, POSITION), unpack(members))
    local loaded = tonumber(scores[1])
    for i = 2, #scores do
      if loaded and scores[i] and tonumber(scores[i]) > loaded then return false end
    end
    return loaded ~= nil
  end
  local reply, room = report(), 2 ^ 22
  for i = 1, count do
    if room < 0 then break end
    local key, blob, ttl = KEYS[3 + count + i], ARGV[5 + 2 * i], tonumber(ARGV[6 + 2 * i])
    if key then
      blob = redis.pcall('GET', key)
      blob = type(blob) == 'string' and blob or ''
      ttl = blob ~= '' and redis.call('PTTL', key) or 0
    end
    room = room - #blob
    local valid = is_valid(blob)
    if valid and ttl > min_ttl then
      reply[#reply + 1] = blob
      reply[#reply + 1] = ttl
    else
      -- A Redis that is too full for a lease refuses it with an error, and the caller loads.
      local lease, holder = KEYS[3 + i], owner
      if lease_ms ~= '0' and not redis.pcall('SET', lease, owner, 'NX', 'PX', lease_ms) then
        if redis.call('PTTL', lease) < 0 then -- Not a lease of ours: it would never end.
          redis.pcall('SET', lease, owner, 'PX', lease_ms)
        else
          holder = redis.pcall('GET', lease)
        end
      end
      reply[#reply + 1] = tonumber(holder) or 0
      reply[#reply + 1] = (blob ~= '' and not valid) and 1 or 0
    end
  end
  return reply
end

-- KEYS continue with the leases to release, then the entries to set.
if operation == 'store' then
  local leases, owner, refused = tonumber(ARGV[3]), ARGV[4], 0
  for i = 1, #KEYS - 3 - leases do
    local set = redis.pcall('SET', KEYS[3 + leases + i], ARGV[3 + 2 * i], 'PX', ARGV[4 + 2 * i])
    if set.err then refused = refused + 1 end
  end
  for i = 1, leases do
    if redis.pcall('GET', KEYS[3 + i]) == owner then redis.call('DEL', KEYS[3 + i]) end
  end
  return refused
end

if operation == 'begin_drain' then
  local nonce, exclusive, restart = unpack(ARGV, 3)
  if not redis.call('SET', KEYS[4], nonce, 'NX', 'PX', 1000) and exclusive == '1' then
    if redis.call('PTTL', KEYS[4]) >= 0 then return false end
    redis.call('DEL', KEYS[4])
  end
  local cursor = redis.call('HGET', state, 'cursor')
  -- With no cursor, nobody knows what the ledger has missed, so none of its positions may stand.
  if not cursor or not (cursor == 'new' or cursor:match('^%d+$')) or cursor == restart then
    redis.call('DEL', ledger, state, marks)
    redis.call('HSET', state, 'cursor', 'new')
  end
  if not head() then append(0, '', nonce, 1) end
  keep_for_a_day()
  return {report(), redis.call('SMEMBERS', marks)}
end

if operation == 'finish_drain' then
  local nonce, capacity, from, to, watermark, names, unnumbered, settled, rewound = unpack(ARGV, 3)
  if redis.pcall('GET', KEYS[4]) == nonce then redis.call('DEL', KEYS[4]) end
  -- Another drain got here first, or Redis has lost deliveries that this one counted on.
  if redis.call('HGET', state, 'cursor') ~= from or not redis.call('ZSCORE', ledger, position) then
    return 0
  end
  if names ~= '' then append(select(2, head()), names, nonce, capacity) end
  if rewound == '1' then redis.call('DEL', marks) end
  local newest = redis.call('HGET', state, 'newest')
  if rewound == '1' or (newest and (' ' .. settled .. ' '):find(' ' .. newest .. ' ', 1, true)) then
    redis.call('HDEL', state, 'newest')
  end
  in_chunks('SREM', marks, words(settled))
  for _, mark in ipairs(words(unnumbered)) do
    -- A new mark here is a commit that its writer didn't deliver.
    if redis.call('SADD', marks, mark) == 1 then redis.call('HSET', state, 'newest', mark) end
  end
  redis.call('HSET', state, 'cursor', to)
  local published = tonumber(redis.call('HGET', state, 'watermark')) or 0
  -- Neither may be from the future, as they are once Redis's clock has stepped back.
  local taken = tonumber(watermark)
  if taken and taken <= now and (taken > published or not (published <= now)) then
    redis.call('HSET', state, 'watermark', watermark)
  end
  keep_for_a_day()
  return 1
end
