//! What a benchmark reports.

pub struct Figure {
    pub name: String,
    pub unit: &'static str,
    pub samples: Vec<f64>,
    /// What the same work came to in this run without the daemon. The lowest is the one to match.
    pub limits: Vec<(&'static str, Vec<f64>)>,
}

impl Figure {
    pub fn new(name: &str, unit: &'static str, samples: Vec<f64>) -> Self {
        Self { name: name.to_owned(), unit, samples, limits: Vec::new() }
    }

    pub fn against(self, what: &'static str, samples: Vec<f64>) -> Self {
        Self { limits: vec![(what, samples)], ..self }
    }

    pub fn median(&self) -> f64 {
        spread(self.samples.clone())[1]
    }

    pub fn print(self, as_json: bool) {
        let Self { name, unit, samples, limits } = self;
        let [least, value, most] = spread(samples);
        let ratios: Vec<_> =
            limits.into_iter().map(|(of, own)| (of, value / spread(own)[1])).collect();
        if as_json {
            let mut line = serde_json::json!({ "name": name, "value": value, "unit": unit });
            let ratio = ratios.iter().map(|(_, ratio)| *ratio).max_by(f64::total_cmp);
            ratio.into_iter().for_each(|ratio| line["ratio"] = ratio.into());
            println!("{line}");
        } else {
            let ratio: String =
                ratios.iter().map(|(of, ratio)| format!("; {ratio:.2} of {of}")).collect();
            let places = if value < 10.0 { 2 } else { 1 };
            println!(
                "{name:50}{value:>10.places$} {unit:9} ({least:.places$} to {most:.places$}{ratio})"
            );
        }
    }
}

/// The least, the median and the most.
fn spread(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [0, samples.len() / 2, samples.len() - 1].map(|place| samples[place])
}
