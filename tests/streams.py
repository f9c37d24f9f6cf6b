"""Streams that run nothing, and know what each has waited for. as_device.py asks them whether work is in order."""

from contextlib import contextmanager

import torch


class Streams:
    """Stands in for `torch.cuda`. A clock has, for each stream, the number of its last piece of work that is done."""

    def __init__(self):
        self.host = {}  # the clock of what the host has waited for
        self.all = []
        self.default = self.current = self.new("default")

    def new(self, name):
        self.all.append(Stream(self, name))
        return self.all[-1]

    def current_stream(self, device=None):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    def synchronize(self, device=None):
        for stream in self.all:
            stream.synchronize()

    def event(self):
        return Event(self)


class Stream:
    device = torch.device("cpu")

    def __init__(self, streams, name):
        self.streams, self.name, self.clock = streams, name, {}

    def __repr__(self):
        return f"the {self.name} stream"

    def tick(self):
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def follows(self, other, tick):
        return max(self.clock.get(other, 0), self.streams.host.get(other, 0)) >= tick

    def record_event(self, event=None):
        event = event or Event(self.streams)
        event.record(self)
        return event

    def wait_event(self, event):
        _catch_up(self.clock, event.clock)

    def wait_stream(self, other):
        _catch_up(self.clock, other.clock)

    def synchronize(self):
        _catch_up(self.streams.host, self.clock)


class Event:
    def __init__(self, streams):
        self.streams, self.clock = streams, {}

    def record(self, stream=None):
        self.clock = dict((stream or self.streams.current).clock)

    def wait(self, stream=None):
        (stream or self.streams.current).wait_event(self)


def _catch_up(clock, other):
    clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in other.items()})
