"""Tests of real SGLang processes with a tiny model. It is a package so that package-scoped fixtures share them."""
