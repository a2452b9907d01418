"""Everything that the agent knows about older agents. Both releases so far speak protocol 1.

conversion.py converts a node once. The other modules deal with what cannot be converted, since it
is still running: the supervisor of a job, a mount that is in use, and a service's proxy.
"""
