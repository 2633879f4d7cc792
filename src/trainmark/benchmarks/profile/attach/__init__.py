"""The part of `trainmark profile` that runs inside the user's processes.

Their Python may be as old as 3.8 and may lack trainmark. So this package imports only the standard library,
torch and, by relative imports, itself.
"""
