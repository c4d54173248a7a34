"""Shrinks a transformers config, keeping what matters to sharding.

Tied weights, grouped-query heads, each kind of layer, experts, encoder and decoder, and every
tower (the text, vision or audio part of a multimodal model) survive. `config.shrink_config` applies
rules that go by the names of settings, which transformers keeps fairly uniform:
`layers` chooses the layers to keep, `sizes` narrows them, `inputs` cuts the vocabulary,
positions and images, and `exceptions` has the few architectures that fit no rule.
"""
