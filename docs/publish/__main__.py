from .figures import draw_result_figures
from .gallery import draw_gallery
from .texts import render_pages

draw_gallery()
draw_result_figures()
for path, text in render_pages().items():
    path.write_text(text, encoding="utf-8")
