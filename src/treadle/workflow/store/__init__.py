"""`ctx.store`: private drafts of shared values, and the writes that they become."""
