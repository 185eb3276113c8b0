"""The data browser: a web page over a home's catalog and exports, served on loopback."""
