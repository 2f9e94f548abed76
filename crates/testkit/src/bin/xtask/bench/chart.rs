//! Bar charts as SVG: one panel for each figure, one bar for each client.

use super::client::Client;
use super::figures::rounded;

const LABELS: f64 = 170.0;
const LONGEST_BAR: f64 = 190.0;
const PANEL_WIDTH: f64 = 420.0;
const ROW: f64 = 22.0;

/// Each panel is a title, and a value for each client.
pub fn draw(clients: &[Client], panels: &[(&str, Vec<f64>)]) -> String {
    let panel_height = ROW * clients.len() as f64 + 46.0;
    let (width, height) =
        (2.0 * PANEL_WIDTH + 10.0, panels.len().div_ceil(2) as f64 * panel_height + 8.0);
    let mut svg = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">"##
        ),
        r##"<rect width="100%" height="100%" rx="6" fill="#fff"/>"##.into(),
    ];
    for (number, (title, values)) in panels.iter().enumerate() {
        let left = (number % 2) as f64 * PANEL_WIDTH + LABELS;
        let top = (number / 2) as f64 * panel_height + 26.0;
        svg.push(format!(r#"<text x="{left}" y="{top}" font-weight="bold">{title}</text>"#));
        let highest = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        for (row, (client, value)) in clients.iter().zip(values).enumerate() {
            let (y, length) = (top + 10.0 + row as f64 * ROW, LONGEST_BAR * value / highest);
            let colour = if client.is_ours() { "#0969da" } else { "#afb8c1" };
            let (name_x, value_x, text_y) = (left - 8.0, left + length + 6.0, y + 12.5);
            let (name, value) = (client.title(), rounded(*value));
            svg.extend([
                format!(r#"<text x="{name_x}" y="{text_y}" text-anchor="end">{name}</text>"#),
                format!(
                    r#"<rect x="{left}" y="{y}" width="{length:.1}" height="16" fill="{colour}"/>"#
                ),
                format!(r#"<text x="{value_x:.1}" y="{text_y}">{value}</text>"#),
            ]);
        }
    }
    svg.join("\n") + "\n</svg>\n"
}
