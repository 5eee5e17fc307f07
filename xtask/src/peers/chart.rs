//! The headline rows as the README's chart.

use anyhow::{Context, Result};
use serde_json::Value;

use super::table::rounded;

/// A row's name, what pinhold does in it, and the peer. The first [`JOBS`] are whole jobs.
const BARS: &[[&str; 3]] = &[
    ["python/loader/images-64/two-workers", "Images, two workers", "torch on a memmap"],
    ["python/loader/images-64/no-workers", "Images, no workers", "torch on a memmap"],
    ["python/loader/tokens-256/memmap", "Tokens", "torch on a memmap"],
    ["python/hand-over/600KB/copied-in", "An array to another process", "multiprocessing"],
    ["arena/iceoryx2/hand-over", "4 KiB to another process", "iceoryx2"],
    ["pool/dpdk/one-thread/singly", "Pool", "DPDK's mempool"],
    ["pool/dpdk/one-thread/bursts", "Pool, in bursts", "DPDK's mempool"],
    ["c/ucx-newest/hit/one-thread", "Cache hit from C", "UCX"],
    ["c/ucx-newest/hit/two-threads", "The same, two threads", "UCX"],
    ["cache/ucx-newest/hit/watched", "Cache hit, untracked memory", "UCX"],
    ["arena/boost/mixed", "Arena, mixed sizes", "Boost.Interprocess"],
    ["arena/keys/lmdb/600KB", "Get by key", "LMDB"],
];
const JOBS: usize = 5;

/// The names of the rows that the chart needs.
pub fn rows() -> Vec<String> {
    BARS.iter().map(|bar| bar[0].to_owned()).collect()
}

const LINE: usize = 26;
const TOP: usize = 44;

/// The place of a ratio on a logarithmic scale.
fn x(ratio: f64) -> f64 {
    (540.0 + 80.0 * ratio.log10().clamp(-2.0, 2.5)).round()
}

/// The chart as SVG. It has a background of its own, to be read on light and dark pages.
pub fn draw(rows: &[Value]) -> Result<String> {
    let bottom = TOP + (BARS.len() + 2) * LINE;
    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 790 {}" font-family="sans-serif" font-size="14" fill="#222">"##,
            bottom + 32
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        r#"<text x="12" y="26" font-weight="bold">pinhold's speed as a multiple of its peer's (logarithmic)</text>"#.into(),
    ];
    for ratio in [0.1, 1.0, 10.0, 100.0] {
        let (x, y, colour) = (x(ratio), bottom + 20, if ratio == 1.0 { "#222" } else { "#ddd" });
        parts.push(format!(r#"<path d="M{x} {TOP}V{bottom}" stroke="{colour}"/>"#));
        parts.push(format!(r#"<text x="{x}" y="{y}" text-anchor="middle">{ratio}×</text>"#));
    }
    for (line, heading) in [(0, "Whole jobs"), (JOBS + 1, "Single calls")] {
        let y = TOP + line * LINE + 18;
        parts.push(format!(r#"<text x="12" y="{y}" font-weight="bold">{heading}</text>"#));
    }
    for (index, [name, work, peer]) in BARS.iter().enumerate() {
        let row = rows.iter().find(|row| row["name"] == *name);
        let ratio = row.and_then(|row| row["result"].as_f64());
        let ratio = ratio.with_context(|| format!("the chart needs the row {name}"))?;
        let line = index + 1 + usize::from(index >= JOBS);
        let (top, one, end) = (TOP + line * LINE + 4, x(1.0), x(ratio));
        let colour = if ratio >= 1.0 { "#2b6cb0" } else { "#c05621" };
        let (y, label_x, label) = (top + 14, end.max(one) + 6.0, rounded(ratio));
        parts.extend([
            format!(r#"<text x="12" y="{y}">{work}</text>"#),
            format!(r##"<text x="235" y="{y}" fill="#666">{peer}</text>"##),
            format!(r#"<path d="M{one} {top}H{end}v18H{one}z" fill="{colour}"/>"#),
            format!(r#"<text x="{label_x}" y="{y}">{label}×</text>"#),
        ]);
    }
    Ok(parts.join("\n") + "\n</svg>\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_loss_points_left_and_a_missing_row_is_an_error() {
        let mut rows = Vec::from_iter(BARS.iter().map(|bar| json!({"name": bar[0], "result": 10})));
        rows[0]["result"] = 0.1.into();
        let chart = draw(&rows).unwrap();
        assert!(chart.contains("M540 74H460v18") && chart.contains("M540 100H620v18"), "{chart}");
        assert!(draw(&rows[1..]).unwrap_err().to_string().contains(BARS[0][0]));
    }
}
