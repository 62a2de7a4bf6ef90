"""Write sample.pdf to this file's directory."""

import io
import math
from pathlib import Path

import pymupdf

STYLESHEET = """
body { font-family: serif; font-size: 11pt; line-height: 1.3 }
h1, h2 { font-family: sans-serif } h1 { font-size: 21pt } h2 { font-size: 14pt; margin-top: 16pt }
table { border-collapse: collapse; margin: 8pt 0 12pt 40pt }
td, th { border: 0.5pt solid black; padding: 3pt 14pt; text-align: right }
pre { font-size: 9.5pt; margin-left: 20pt } .formula { text-align: center; font-size: 13pt; margin: 16pt }
"""


def format_table_row(length_meters):
    """Return the HTML row for a pendulum: its length, period, time for 20 swings, and swings per minute."""
    period_seconds = 2 * math.pi * math.sqrt(length_meters / 9.81)
    cells = f"{length_meters:.2f}", f"{period_seconds:.3f}", f"{20 * period_seconds:.1f}", f"{60 / period_seconds:.1f}"
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


HTML_PAGES = [
    """<h1>Measuring Gravity with a Pendulum</h1>
    <p>A weight on a string is one of the oldest precision instruments. With a tape measure and a stopwatch, it gives
    the acceleration due to gravity to better than one percent. This note explains the method, lists the values to
    expect, and shows where the errors come from.</p>
    <h2>1 Theory</h2>
    <p>For small swings, the period depends only on the length of the string and on gravity. The mass of the weight does
    not matter, and neither does the width of the swing. Solving for the acceleration gives</p>
    <p class="formula"><i>g</i> = 4<i>π</i><sup>2</sup><i>L</i> / <i>T</i><sup>2</sup></p>
    <p>where the length is measured from the pivot to the centre of the weight. A string four times as long therefore
    takes twice as long to swing.</p>
    <h2>2 Method</h2>
    <ol><li>Hang a small, dense weight from a rigid support.</li>
    <li>Measure the length to the nearest millimetre.</li>
    <li>Release the weight from an angle of less than ten degrees.</li>
    <li>Time twenty full swings, and divide by twenty.</li></ol>
    <p>Start and stop the watch as the weight passes its lowest point, where it moves fastest and the moment is easiest
    to judge.</p>""",
    f"""<h2>3 Expected values</h2>
    <p>The table gives the periods calculated for five lengths, in a place where the acceleration is 9.81 metres per
    second squared.</p>
    <table><tr><th>Length (m)</th><th>Period (s)</th><th>20 swings (s)</th><th>Swings a minute</th></tr>
    {"".join(map(format_table_row, (0.25, 0.5, 1, 1.5, 2)))}</table>
    <h2>4 Sources of error</h2>
    <ul><li>Reaction time adds about 0.2 seconds to each timing.</li>
    <li>A swing of twenty degrees lengthens the period by 0.8 percent.</li>
    <li>A string that stretches is longer than it was when measured.</li></ul>
    <p>The period is squared in the formula, so an error in it counts twice. Timing more swings is the cheapest way to a
    better result.</p>""",
]


def main():
    buffer = io.BytesIO()
    page_rect = pymupdf.paper_rect("a4")
    writer = pymupdf.DocumentWriter(buffer)
    for html in HTML_PAGES:
        story = pymupdf.Story(html, STYLESHEET)
        story.place(pymupdf.Rect(64, 64, page_rect.width - 64, page_rect.height - 64))
        story.draw(writer.begin_page(page_rect))
        writer.end_page()
    writer.close()
    document = pymupdf.open(stream=buffer)
    document.subset_fonts()
    document.ez_save(Path(__file__).with_name("sample.pdf"))


if __name__ == "__main__":
    main()
