"""The dashboard. Its page is plain files, with no build step and nothing from other hosts.

`files/markdown-it.*` is another project's release, unchanged. Conversations are kept in the browser, never here.

It imports `api`, whose server it adds routes to, and `atlas`.
"""
