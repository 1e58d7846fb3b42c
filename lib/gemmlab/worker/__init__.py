"""Code that runs inside the install under test.

It is sent there as source code under another package name, so it must use only relative imports,
Python 3.8 syntax, the standard library, NumPy and the library being measured.
"""
