-- The ledger's operations, each of them atomic. ledger.py explains the data and why it is right.
-- Numbers that are returned or sent must be whole in Lua 5.4 too, which Dragonfly runs.

local index, old_index, log, state, outbox_ids = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local OWN_KEYS, WORD, POSITION, LOG_WORDS = 5, 8, 12, 16384
local operation = ARGV[1]

-- KEYS continue with the leases to release, then the entries to set.
if operation == 'store' then
  local leases, caller, refused = tonumber(ARGV[2]), ARGV[3], 0
  for i = 1, #KEYS - OWN_KEYS - leases do
    local key, blob, ttl = KEYS[OWN_KEYS + leases + i], ARGV[2 + 2 * i], ARGV[3 + 2 * i]
    if redis.pcall('SET', key, blob, 'PX', ttl).err then refused = refused + 1 end
  end
  for i = OWN_KEYS + 1, OWN_KEYS + leases do
    if redis.pcall('GET', KEYS[i]) == caller then redis.call('DEL', KEYS[i]) end
  end
  return refused
end

local head = redis.call('HGET', index, 'head')
if head and #head ~= POSITION then return redis.error_reply('WRONGTYPE Not a ledger') end

local time
local function now()
  time = time or redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

local function report()
  local progress = redis.call('HMGET', state, 'watermark', 'cursor', 'newest')
  return {head or '', now(), tonumber(progress[1]) or 0, progress[2] or '', progress[3] or ''}
end

-- Which of the packed dependency keys were invalidated after `position`. Nil if nobody knows.
local function invalidated_since(position, packed)
  if position == head then return '' end
  if not head then return nil end
  local count, since, found = math.floor(#packed / WORD), struct.unpack('>I6', position), ''
  local format = ('c8'):rep(count)
  for which = 1, 2 do -- The index, then the old index.
    -- struct.unpack ends with a number, which is one more field that nobody looks at.
    local offsets = redis.call('HMGET', KEYS[which], position, struct.unpack(format, packed))
    for i = 1, count do
      local offset = offsets[i + 1]
      if offset and not ((tonumber(offset) or math.huge) <= since) then
        found = found .. packed:sub((i - 1) * WORD + 1, i * WORD)
      end
    end
    if offsets[1] then return found end
  end
end

-- KEYS continue with a lease for each entry, then the entries themselves. In a cluster those live in
-- other slots, so the caller has read them, and passes each one's start with its time to live.
-- It leaves out the report if the head is `unless`, and the last keys if the reply grows huge.
if operation == 'fetch' then
  local count, caller, lease_ms, min_ttl, unless = tonumber(ARGV[2]), unpack(ARGV, 3, 6)
  local reply, room = {head ~= unless and report() or 0}, 2 ^ 22
  for i = 1, count do
    if room < 0 then break end
    local key, blob, ttl = KEYS[OWN_KEYS + count + i], ARGV[5 + 2 * i], ARGV[6 + 2 * i]
    blob = key and redis.pcall('GET', key) or blob
    local size = type(blob) == 'string' and #blob or 0
    local listed = size >= POSITION + 2 and struct.unpack('>I2', blob, POSITION + 1)
    local valid = listed and listed <= 2000 and '' == invalidated_since(
      blob:sub(1, POSITION), blob:sub(POSITION + 3, POSITION + 2 + listed * WORD))
    room, ttl = room - size, valid and (key and redis.call('PTTL', key) or tonumber(ttl))
    if ttl and ttl > tonumber(min_ttl) then
      reply[2 * i], reply[2 * i + 1] = blob, ttl
    else
      -- A Redis that is too full for a lease refuses it with an error, and the caller loads.
      local lease, holder = KEYS[OWN_KEYS + i], caller
      if lease_ms ~= '0' and not redis.pcall('SET', lease, caller, 'NX', 'PX', lease_ms) then
        if redis.call('PTTL', lease) < 0 then -- Not a lease of ours: it would never end.
          redis.pcall('SET', lease, caller, 'PX', lease_ms)
        else
          holder = redis.pcall('GET', lease)
        end
      end
      reply[2 * i], reply[2 * i + 1] = tonumber(holder) or 0, (size > 0 and not valid) and 1 or 0
    end
  end
  return reply
end

if operation == 'catch_up' then return {report()} end

local function whole(number)
  return string.format('%d', number)
end

local function offset_of(position)
  return (struct.unpack('>I6', position))
end

if operation == 'recheck' then
  local position, reported, packed = unpack(ARGV, 2)
  if not invalidated_since(reported, '') then return false end
  local invalidated = invalidated_since(position, packed)
  if invalidated then return invalidated end
  -- A position from before both indexes has only been forgotten. Any other has been lost.
  local start = redis.call('HGET', old_index, 'start') or redis.call('HGET', index, 'start')
  return offset_of(position) <= (tonumber(start) or 0) and packed
end

-- Lua can't unpack more than a few thousand values at once.
local function in_chunks(command, key, values)
  for i = 1, #values, 2000 do
    redis.call(command, key, unpack(values, i, math.min(i + 1999, #values)))
  end
end

local function split(text)
  local found = {}
  for each in text:gmatch('%S+') do found[#found + 1] = each end
  return found
end

local function keep_for_a_day()
  for i = 1, OWN_KEYS do redis.call('EXPIRE', KEYS[i], '86400') end
end

-- The offset of the log's first word, when its last is at `offset`. ledger.py has this too.
local function log_start(offset)
  return math.max(0, math.floor(offset / LOG_WORDS) - 1) * LOG_WORDS
end

local function write_log(from, to, words)
  local was, start = log_start(from), log_start(to)
  if start >= from then
    return redis.call('SET', log, words:sub((start - from) * WORD + 1))
  elseif start > was then
    redis.call('SET', log, redis.call('GETRANGE', log, whole((start - was) * WORD), '-1'))
  end
  -- Not APPEND: a log that was evicted comes back as zeros, with each new word in its right place.
  redis.call('SETRANGE', log, whole((from - start) * WORD), words)
end

-- Invalidate the packed dependency keys, and move the head to a new position. Any further
-- arguments are fields and values to set in the state.
local function append(packed, nonce, capacity, ...)
  local from = head and offset_of(head) or 0
  local to = from + math.floor(#packed / WORD) + 1
  local fields, offset = {}, whole(to)
  local is_new = not head or redis.call('HLEN', index) >= tonumber(capacity)
  if is_new then
    redis.call('UNLINK', old_index)
    if head then redis.call('RENAME', index, old_index) else redis.call('UNLINK', index) end
    fields = {'start', whole(from)}
  end
  -- The time makes a command that is sent twice yield two positions.
  head = struct.pack('>I6I6', to, (tonumber(nonce) + now()) % 2 ^ 48)
  local count = #fields
  for i = 1, #packed, WORD do
    fields[count + 1], fields[count + 2], count = packed:sub(i, i + WORD - 1), offset, count + 2
  end
  fields[count + 1], fields[count + 2] = head, offset
  fields[count + 3], fields[count + 4] = 'head', head
  in_chunks('HSET', index, fields)
  write_log(from, to, packed .. head:sub(-WORD))
  is_new = redis.call('HSET', state, 'head', head, ...) > 0 or is_new
  if is_new or redis.call('PTTL', log) == -1 then keep_for_a_day() end
end

if operation == 'deliver' then
  local packed, nonce, capacity, delivered = unpack(ARGV, 2)
  local ids = split(delivered)
  if #ids == 0 then
    append(packed, nonce, capacity)
  else
    -- Followers remember the newest id, in case the database and Redis both lose it.
    append(packed, nonce, capacity, 'newest', ids[#ids])
    -- The ids spare the drain a second delivery, and show it when the database has lost a commit.
    local waiting = redis.call('SCARD', outbox_ids)
    if waiting < 20000 then in_chunks('SADD', outbox_ids, ids) end
    if waiting == 0 then keep_for_a_day() end
  end
  return {report()}
end

local drain_lock = KEYS[OWN_KEYS + 1]

if operation == 'begin_drain' then
  local nonce, exclusive, restart = unpack(ARGV, 2)
  if not redis.call('SET', drain_lock, nonce, 'NX', 'PX', '1000') and exclusive == '1' then
    if redis.call('PTTL', drain_lock) >= 0 then return false end
    redis.call('DEL', drain_lock)
  end
  local cursor = redis.call('HGET', state, 'cursor')
  -- With no cursor, nobody knows what the ledger has missed, so none of its positions may stand.
  if not cursor or not (cursor == 'new' or cursor:match('^%d+$')) or cursor == restart then
    redis.call('UNLINK', unpack(KEYS, 1, OWN_KEYS))
    redis.call('HSET', state, 'cursor', 'new')
    head = false
  end
  if head then redis.call('HSET', state, 'head', head) else append('', nonce) end
  keep_for_a_day()
  return {report(), redis.call('SMEMBERS', outbox_ids)}
end

if operation == 'finish_drain' then
  local position, nonce, capacity, from, to, watermark = unpack(ARGV, 2, 7)
  local packed, unnumbered, settled, rewound = unpack(ARGV, 8)
  if redis.pcall('GET', drain_lock) == nonce then redis.call('DEL', drain_lock) end
  -- Another drain got here first, or Redis has lost deliveries that this one counted on.
  if redis.call('HGET', state, 'cursor') ~= from or not invalidated_since(position, '') then
    return 0
  end
  if packed ~= '' then append(packed, nonce, capacity) end
  if rewound == '1' then redis.call('DEL', outbox_ids) end
  local newest = redis.call('HGET', state, 'newest')
  if rewound == '1' or (newest and (' ' .. settled .. ' '):find(' ' .. newest .. ' ', 1, true)) then
    redis.call('HDEL', state, 'newest')
  end
  in_chunks('SREM', outbox_ids, split(settled))
  for _, id in ipairs(split(unnumbered)) do
    -- An id that is new here is of a commit that its writer didn't deliver.
    if redis.call('SADD', outbox_ids, id) == 1 then redis.call('HSET', state, 'newest', id) end
  end
  redis.call('HSET', state, 'cursor', to)
  local published = tonumber(redis.call('HGET', state, 'watermark')) or 0
  -- Neither may be from the future, as they are once Redis's clock has stepped back.
  local taken = tonumber(watermark)
  if taken and taken <= now() and (taken > published or not (published <= now())) then
    redis.call('HSET', state, 'watermark', watermark)
  end
  keep_for_a_day()
  return 1
end
