"""The protocols that chat front ends speak. Each is a view of starting, following and answering."""
