"""Keep trials from changing the user's files, stores and trackers.

The caller makes a ``Scratch``, and hands its spec to a new process. That process calls ``confine``, which has the
kernel redirect or deny its writes, and then ``guard_process``, which replaces Python functions for all the rest.
"""
