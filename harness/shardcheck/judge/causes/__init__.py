"""The known causes, by topic.

To add one, write a rule with `@cause` in any module here. Read [Note: Precedence between rules] in
`judge/cause.py` first. A new module must also be listed in `judge/catalogue.py`.
"""
