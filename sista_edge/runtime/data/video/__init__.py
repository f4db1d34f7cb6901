"""Video files, streams and cameras."""


class VideoError(Exception):
    """Ends a video. The message follows the video's name, and never quotes its address or FFmpeg's log."""
