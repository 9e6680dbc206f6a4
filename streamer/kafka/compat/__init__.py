"""Every use of kafka-python's private API, and the reason for its upper version bound."""
