"""The search behind `shardcheck fit`.

`space` lists the set-ups, `estimates` gives each a cost and a rough peak, and `search` tries them,
the cheapest first. `writing` turns one into an accelerate YAML and into calls of `fully_shard`.
"""
