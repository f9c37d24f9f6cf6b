"""For the commands that tests start. Python would spend a second at exit on collecting torch's modules."""

import atexit
import gc

atexit.register(gc.freeze)
