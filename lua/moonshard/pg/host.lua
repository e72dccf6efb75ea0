---@meta
-- What the engine needs from the program that it runs in. Types only.
-- Times are seconds. A deadline is a value of `now()`; nil waits for ever.

---@class moonshard.Host
---@field connect fun(host: string, port: integer, deadline: number): moonshard.Socket?, string?
---@field now fun(): number
---@field sleep fun(seconds: number)
---@field after fun(seconds: number, fn: fun()): boolean calls `fn` once, later, where it can use sockets and belongs to
---no request; false if it cannot. It keeps no process or loop alive, and is dropped when they end.
---@field spawn fun(fn: function, ...: any): any starts a task, which the same caller must `wait` for
---@field wait fun(task: any): boolean, ... returns as `pcall` does
---@field semaphore fun(count: integer): moonshard.Semaphore
---@field warn fun(line: string) writes to the program's log
---@field board? fun(meter: moonshard.Meter, name?: string): moonshard.Board? where its processes add up their metrics

---`send` must keep what arrives while it is blocked, for `receive`: a server does not read the rest of a
---pipeline until its replies have been taken.
---@class moonshard.Socket
---@field send fun(self, bytes: string, deadline?: number): true?, string?
---@field receive fun(self, deadline?: number): string?, string? at least one byte
---@field park fun(self): boolean makes it idle, so that it outlives its user; false if it cannot be
---@field resume fun(self): boolean takes it back; false if it died meanwhile
---@field close fun(self)

---@class moonshard.Semaphore
---@field wait fun(self, timeout: number): boolean first come, first served
---@field post fun(self)
