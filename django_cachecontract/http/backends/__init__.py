"""Ways of purging tagged pages from a shared cache."""

from .base import Backend, PurgeFailed
from .cloudflare import Cloudflare
from .fastly import Fastly
from .varnish import Varnish

__all__ = ["Backend", "Cloudflare", "Fastly", "PurgeFailed", "Varnish"]
