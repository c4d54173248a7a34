"""Makes a model tiny, and keeps what matters to sharding. No Hugging Face package is needed.

Tied weights, grouped-query heads, each kind of layer, and experts survive. The rules go by the
names of settings, which are fairly uniform across code bases: `layers` chooses the layers to keep,
and `sizes` narrows them. `configs` applies them to any config object, and `constructors` to those
that a script hands to a model. `hf/shrink/` applies the same rules to transformers' configs.
"""
