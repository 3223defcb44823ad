"""Every use of a library's private API: one module a library, each behind a `Library` version guard."""
