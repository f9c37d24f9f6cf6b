"""The programs that are built on the plugin. The plugin imports none of them."""
