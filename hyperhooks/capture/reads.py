"""The queues that the recorders share, so that an audited step waits for a device once for each."""

from hyperhooks.tensors.readings import Readings

pass_reads = Readings()
"""Due at the end of backward."""
loop_reads = Readings()
"""Due after the update."""
