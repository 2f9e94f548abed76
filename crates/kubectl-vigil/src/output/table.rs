//! Lays rows out in columns that stay where they are.
//!
//! The first rows under a header set the widths, with some room to spare. A later cell that is
//! longer pushes only its own row along, and no further than it must.

use std::collections::HashMap;

use anstyle::AnsiColor;
use console::measure_text_width;

use super::Palette;
use crate::terminal::escape;

const GAP: usize = 2;

pub struct Cell {
    header: String,
    text: String,
    colour: Option<AnsiColor>,
    least_width: usize,
    /// Whether later cells may well be longer.
    may_grow: bool,
}

pub struct Table {
    palette: Palette,
    shows_headers: bool,
    /// Rows wait here until their widths are known, each with the lines that follow it.
    waiting: Vec<(Vec<Cell>, String)>,
    /// By the headers. Different kinds have different columns.
    widths: HashMap<Vec<String>, Vec<usize>>,
    last_headers: Vec<String>,
}

impl Cell {
    pub fn new(header: &str, text: &str) -> Self {
        let (header, text) = (escape(header).into(), escape(text).into());
        Self { header, text, colour: None, least_width: 0, may_grow: true }
    }

    pub fn at_least(self, least_width: usize) -> Self {
        Self { least_width, ..self }
    }

    pub fn exactly(self, width: usize) -> Self {
        Self { may_grow: false, ..self.at_least(width) }
    }

    pub fn coloured(self, colour: AnsiColor) -> Self {
        Self { colour: Some(colour), ..self }
    }

    fn wanted_width(&self) -> usize {
        let width = measure_text_width(&self.text);
        let spare = if self.may_grow { 3 + width / 8 } else { 0 };
        (width + spare).max(self.least_width).max(measure_text_width(&self.header))
    }
}

impl Table {
    pub fn new(palette: Palette, shows_headers: bool) -> Self {
        Self {
            palette,
            shows_headers,
            waiting: Vec::new(),
            widths: HashMap::new(),
            last_headers: Vec::new(),
        }
    }

    /// A row of no cells is only its `lines_below`.
    pub fn add(&mut self, cells: Vec<Cell>, lines_below: String) {
        self.waiting.push((cells, lines_below));
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether rows wait, and none has been written yet.
    pub fn is_before_first_rows(&self) -> bool {
        self.widths.is_empty() && !self.waiting.is_empty()
    }

    pub fn write(&mut self, out: &mut String) {
        let headers_of =
            |cells: &[Cell]| Vec::from_iter(cells.iter().map(|cell| cell.header.clone()));
        let rows = std::mem::take(&mut self.waiting);
        let mut new: HashMap<_, Vec<usize>> = HashMap::new();
        for (cells, _) in
            rows.iter().filter(|(cells, _)| !self.widths.contains_key(&headers_of(cells)))
        {
            let widths = new.entry(headers_of(cells)).or_insert_with(|| vec![0; cells.len()]);
            widths
                .iter_mut()
                .zip(cells)
                .for_each(|(width, cell)| *width = cell.wanted_width().max(*width));
        }
        self.widths.extend(new);
        for (cells, lines_below) in rows {
            let headers = headers_of(&cells);
            if !cells.is_empty() {
                let widths = &self.widths[&headers];
                if self.shows_headers && self.last_headers != headers {
                    self.line(out, widths, headers.iter().map(|header| (&**header, None)));
                }
                self.line(out, widths, cells.iter().map(|cell| (&*cell.text, cell.colour)));
                self.last_headers = headers;
            }
            out.push_str(&lines_below);
        }
    }

    fn line<'a>(
        &self,
        out: &mut String,
        widths: &[usize],
        cells: impl Iterator<Item = (&'a str, Option<AnsiColor>)>,
    ) {
        let (mut reached, mut column_start) = (0, 0);
        for ((text, colour), width) in cells.zip(widths) {
            let start = if column_start == 0 { 0 } else { (reached + GAP).max(column_start) };
            out.extend(std::iter::repeat_n(' ', start - reached));
            out.push_str(&colour.map_or(text.into(), |colour| self.palette.paint(colour, text)));
            (reached, column_start) =
                (start + measure_text_width(text), column_start + width + GAP);
        }
        out.truncate(out.trim_end_matches(' ').len());
        out.push('\n');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_cell_moves_only_its_own_row() {
        let (mut table, mut out) = (Table::new(Palette { colour: false }, true), String::new());
        for batch in [&["a", "語語"][..], &["much too long", "b"]] {
            for name in batch {
                table.add(
                    vec![
                        Cell::new("NAME", name),
                        Cell::new("READY", "1").at_least(9),
                        Cell::new("AGE", "2s"),
                    ],
                    String::new(),
                );
            }
            table.write(&mut out);
        }
        let expected = [
            "NAME     READY      AGE",
            "a        1          2s",
            "語語     1          2s",
            "much too long  1    2s",
            "b        1          2s",
        ];
        assert_eq!(Vec::from_iter(out.lines()), expected);
    }
}
