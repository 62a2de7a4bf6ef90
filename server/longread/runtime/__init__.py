"""The services that all documents and chats share: the model, the request limiter, the workers and export."""
