"""Every reach into Django's private API. Check this package first when Django is upgraded."""
