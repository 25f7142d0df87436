"""seqfuse within other libraries' models. Importing this imports none of them."""

from seqfuse.integrations import diffusers

__all__ = ["diffusers"]
