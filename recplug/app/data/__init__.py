"""The sources of samples. None of them imports torch, so a bad config or file is reported without the wait for it."""
