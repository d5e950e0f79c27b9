"""Mail, with its headers and attachments."""
