"""`hotpath verify`: runs a user's own launch command stock and patched, and compares the numbers.

The command is never edited. Its ranks find a request through one environment variable, and
`job/monitors/verify/` carries it out.
"""
