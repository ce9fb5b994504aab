-- Posts the file, with its two marks replaced by a counter so that no two requests are the same.
local before, between, after
local count = os.time() % 100000 * 1000000

function init(args)
  before, between, after = io.open(args[1]):read("*a"):match("^(.-)@@(.-)@@(.*)$")
end

function request()
  count = count + 1
  local mark = string.format("%012d", count)
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, before .. mark .. between .. mark .. after)
end

function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    e.connect + e.read + e.write + e.status + e.timeout)
end
