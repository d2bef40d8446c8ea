"""A site's side: from a task to a reply, with no socket and no clock."""
