"""The write path: every statement is seen, recorded in the outbox, and delivered after commit.

To follow a ``save()``, read ``hooks``, ``recording``, one database's file in ``row_capture``, and
then ``commits`` and ``delivery``.
"""
