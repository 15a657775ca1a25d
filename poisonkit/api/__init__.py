"""The verbs; each is exported lazily from the package."""
