"""Building ahead for a server: workflows run in a real ComfyUI that opens no port, and their engines are awaited."""
