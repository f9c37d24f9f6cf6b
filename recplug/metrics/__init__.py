"""The tensor weighted average (TWA). It needs nothing else of recplug but its errors."""
