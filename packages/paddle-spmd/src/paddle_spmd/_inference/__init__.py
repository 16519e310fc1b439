"""How one op may be sharded: its description, its sound strategies, and the choice among them.

Nothing here knows a particular op. The ops are described in `_rules`.
"""
