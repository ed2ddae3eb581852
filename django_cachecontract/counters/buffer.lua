-- One counter's adds in Redis. buffer.py explains why they are counted at most once.
-- A buffer is a hash of amounts by address. Its own fields start with a dot, which no address does.
local open, sealed, last_id = KEYS[1], KEYS[2], KEYS[3]
local MAX_ROWS = 20000

local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local function text(number) return string.format('%.0f', number) end

local function oldest_age()
  local opened = redis.call('HGET', sealed, '.opened') or redis.call('HGET', open, '.opened')
  -- If the clock went back, the age is unknown, so it counts from either side.
  return opened and math.abs(now - opened)
end

local commands = {}

-- Returns whether the amount was taken, and whether this caller should save the buffer.
function commands.add(address, amount, max_loss)
  local age, limit = oldest_age() or 0, tonumber(max_loss)
  local size = redis.call('HLEN', open)
  if size == 0 then
    local id = math.max(now, (redis.call('GET', last_id) or 0) + 1)
    redis.call('HSET', open, '.id', text(id), '.opened', text(now))
  end
  local taken = age < limit and size < MAX_ROWS
    and type(redis.pcall('HINCRBY', open, address, amount)) == 'number'
  local due = (age > limit / 2 or size > MAX_ROWS / 2)
    and math.abs(now - (redis.call('HGET', open, '.asked') or 0)) > math.min(limit / 8, 500000)
  if due then redis.call('HSET', open, '.asked', text(now)) end
  return {taken and 1 or 0, due and 1 or 0}
end

-- Returns the sealed buffer, after sealing the open one if there is none.
function commands.seal()
  local id = redis.call('HGET', open, '.id')
  if id and redis.call('RENAMENX', open, sealed) == 1 then
    redis.call('SET', last_id, id)
  end
  return redis.call('HGETALL', sealed)
end

function commands.drop(id, highest_saved)
  if redis.call('HGET', sealed, '.id') == id then redis.call('DEL', sealed) end
  if tonumber(redis.call('GET', last_id) or 0) < tonumber(highest_saved) then
    redis.call('SET', last_id, highest_saved)
  end
end

function commands.read(...)
  return {redis.call('HMGET', sealed, '.id', ...), redis.call('HMGET', open, '.id', ...)}
end

function commands.measure()
  local rows = 0
  for _, buffer in ipairs({open, sealed}) do
    rows = rows + math.max(0, redis.call('HLEN', buffer) - 2 - redis.call('HEXISTS', buffer, '.asked'))
  end
  return {rows, rows > 0 and oldest_age() or 0}
end

return commands[ARGV[1]](unpack(ARGV, 2))
