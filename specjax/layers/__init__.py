"""The layers from which targets and drafters are built.

A module holds only weights. Whatever changes, such as the cache, is an argument and a result.

The layers have no batch axis. They work on one flat axis of rows, where a row is one token position of some
request. The first `live` rows are real, and the rest are padding.
"""
