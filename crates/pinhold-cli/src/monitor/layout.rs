//! Fitting tables into a terminal of any size.

use console::{Alignment, measure_text_width, pad_str, truncate_str};

use crate::output::printable;

/// Names are cut to this width before any column is left out.
const NARROWEST_NAME: usize = 12;
const GAP: &str = "  ";
const MOST_NOTES: usize = 3;

/// The columns are in the order of their importance. The cells have no control characters.
pub(super) struct Table {
    /// Whether each column has names, which are aligned left and can be cut, or figures.
    pub(super) has_names: Vec<bool>,
    /// The first row has the headings.
    pub(super) rows: Vec<Vec<String>>,
}

fn cut(text: &str, width: usize) -> String {
    if measure_text_width(text) <= width {
        return text.into();
    }
    truncate_str(text, width, if width == 0 { "" } else { "…" }).into()
}

impl Table {
    fn widths(&self, room: usize) -> Vec<usize> {
        let widest = |at: usize| self.rows.iter().map(|row| measure_text_width(&row[at])).max();
        let mut wanted = Vec::from_iter((0..self.has_names.len()).filter_map(widest));
        let total =
            |widths: &[usize]| widths.iter().sum::<usize>() + GAP.len() * (widths.len() - 1);
        loop {
            let mut widths = wanted.clone();
            while total(&widths) > room {
                let names = widths.iter_mut().zip(&self.has_names).filter(|(_, is_name)| **is_name);
                match names.map(|(width, _)| width).max().filter(|it| **it > NARROWEST_NAME) {
                    Some(width) => *width -= 1,
                    None => break,
                }
            }
            if total(&widths) <= room || widths.len() == 1 {
                return widths;
            }
            wanted.pop();
        }
    }

    /// At most `height` lines, of which the last says how many rows are left out.
    fn lines(&self, width: usize, height: usize) -> Vec<String> {
        let widths = self.widths(width);
        let line = |row: &Vec<String>| {
            let cells =
                row.iter().zip(&widths).zip(&self.has_names).map(|((cell, &width), &name)| {
                    let side = if name { Alignment::Left } else { Alignment::Right };
                    pad_str(&cut(cell, width), width, side, None).into_owned()
                });
            cut(Vec::from_iter(cells).join(GAP).trim_end(), width)
        };
        let shown = if self.rows.len() > height { height.saturating_sub(1) } else { usize::MAX };
        let left = self.rows.len().checked_sub(shown.max(1)).filter(|_| height > 0);
        let more = left.map(|count| cut(&format!("and {count} more"), width));
        self.rows.iter().take(shown).map(line).chain(more).collect()
    }
}

/// The tables, with an empty line between them. Short ones are whole, and the others share the rest
/// of the height equally. Those that would not get one row are left out, from the last on.
pub(super) fn lines(tables: &[Table], width: usize, height: usize) -> Vec<String> {
    let needs = |tables: &[Table], most: usize| {
        tables.iter().map(|table| table.rows.len().min(most) + 1).sum::<usize>().saturating_sub(1)
    };
    let mut tables = tables;
    while tables.len() > 1 && needs(tables, 3) > height {
        tables = &tables[..tables.len() - 1];
    }
    let longest = tables.iter().map(|table| table.rows.len()).max().unwrap_or(0);
    let most = (0..=longest).rev().find(|&most| needs(tables, most) <= height).unwrap_or(0);
    Vec::from_iter(tables.iter().map(|table| table.lines(width, most))).join(&String::new())
}

/// One screen of the live view.
pub(super) fn frame(
    title: &str,
    tables: &[Table],
    notes: &[String],
    (width, height): (usize, usize),
) -> Vec<String> {
    let shown = if height == usize::MAX { notes.len() } else { notes.len().min(MOST_NOTES) };
    let left = Some(notes.len() - shown).filter(|&count| count > 0);
    let more = left.map(|count| format!("`pinhold top --once` shows {count} more of these."));
    let notes = notes[..shown].iter().map(|note| printable(note)).chain(more);
    let top = [title.into()].into_iter().chain(notes).chain([String::new()]);
    let mut all = Vec::from_iter(top.map(|line| cut(&line, width)));
    all.extend(lines(tables, width, height.saturating_sub(all.len())));
    all.truncate(height);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(name: &str, rows: usize) -> Table {
        let row = |at: usize| vec![name.into(), at.to_string(), "1.5 GiB".into()];
        let head = ["NAME", "N", "SIZE"].map(String::from).into();
        let rows = [head].into_iter().chain((0..rows).map(row)).collect();
        Table { has_names: vec![true, false, false], rows }
    }

    #[test]
    fn names_are_cut_before_columns_are_left_out() {
        let row = |width| lines(&[table("a-name-of-twenty-two-c", 1)], width, 9)[1].clone();
        assert_eq!(row(34), "a-name-of-twenty-two-c  0  1.5 GiB");
        assert_eq!(row(24), "a-name-of-t…  0  1.5 GiB");
        assert_eq!(row(23), "a-name-of-twenty-tw…  0");
    }

    #[test]
    fn a_long_table_leaves_room_for_a_short_one() {
        let shown = lines(&[table("long", 50), table("short", 1)], 80, 7);
        assert_eq!(shown[3..], ["and 48 more", "", "NAME   N     SIZE", "short  0  1.5 GiB"]);
    }

    #[test]
    fn a_frame_fits_every_size() {
        let tables = [table("数据集数据集数据集数据集", 9), table("e\u{301}", 1), table("c", 4)];
        let notes = vec!["a note of more than thirty letters".to_owned(); 5];
        for size in [1, 2, 3, 13, 24, 40]
            .into_iter()
            .flat_map(|width| (1..28).map(move |height| (width, height)))
        {
            let lines = frame("title", &tables, &notes, size);
            assert!((1..=size.1).contains(&lines.len()), "{size:?}: {lines:#?}");
            assert!(
                lines.iter().all(|it| measure_text_width(it) <= size.0),
                "{size:?}: {lines:#?}"
            );
        }
    }
}
