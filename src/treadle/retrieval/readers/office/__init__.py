"""Word processors' documents and slides.

anydoc reads them. What it would drop or run together is first rewritten as plain text in the file.
"""
