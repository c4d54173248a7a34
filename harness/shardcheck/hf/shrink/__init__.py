"""Shrinks a transformers config, with every tower: the text, vision or audio part of a model.

`config.shrink_config` applies the rules of `shardcheck.shrink`. Besides, `inputs` cuts the
vocabulary, positions and images, and `exceptions` has the few architectures that fit no rule.
"""
