"""The LMDB log. It keeps bytes in order and knows no workflow rule."""
