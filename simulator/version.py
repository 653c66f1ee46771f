"""The release. Raise it when figures change, so that a resumed sweep can tell its rows apart."""

VERSION = "0.3.0"
