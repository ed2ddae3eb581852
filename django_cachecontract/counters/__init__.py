"""Write-behind counters: adds wait in a queue, and are folded into their column later.

An add is a *step*, a row in our own table. With ``max_loss`` it first waits in a *buffer* in Redis,
which is *saved* as steps. *Folding* adds steps to the column and deletes them, in one transaction.
"""
