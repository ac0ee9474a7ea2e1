"""One value for each kind of work.

An operation is checked once, when it is made. It knows what it reads, writes and keeps alive, and
how to run on a stream, become a node, and replace a node's or an executable's parameters.
"""
