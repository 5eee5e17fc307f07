//! The bytes of a process's file of metrics.
//!
//! The file has the format's number, a checksum of the body, and the body after its length. A number
//! is 8 bytes in little-endian order, and a text is its length and its UTF-8. Figures and kinds go by
//! name, so a later release can add some within this format.

const FORMAT: u64 = 1;

/// A statistic, with its name in the JSON of `pinhold top`.
pub(crate) type Figure = (&'static str, u64);

/// What one process shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessMetrics {
    /// Its id in the reader's PID namespace if it has one there, and otherwise in its own.
    pub pid: u32,
    /// The name of its main thread.
    pub program: String,
    /// When it wrote this, in milliseconds since 1970.
    pub time_ms: u64,
    /// Its pools and caches, oldest first.
    pub subjects: Vec<SubjectMetrics>,
}

/// A pool or a cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubjectMetrics {
    /// `pool` or `cache`.
    pub kind: String,
    /// A random number, since neither names nor process ids are unique.
    pub id: u64,
    /// It is empty if the program gave none.
    pub name: String,
    /// Its statistics, by name.
    pub figures: Vec<(String, u64)>,
}

/// Why bytes are not metrics.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Illegible {
    Newer,
    /// They may only have been read during a write.
    Torn,
}

/// FNV-1a.
fn checksum(bytes: &[u8]) -> u64 {
    let step = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

#[derive(Default)]
struct Encoder(Vec<u8>);

impl Encoder {
    fn number(&mut self, number: u64) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.number(bytes.as_ref().len() as u64).0.extend(bytes.as_ref());
        self
    }
}

struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    fn number(&mut self) -> Option<u64> {
        self.0.split_off(..8)?.try_into().ok().map(u64::from_le_bytes)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.number()? as usize;
        self.0.split_off(..len)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?.to_vec()).ok()
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }

    fn subject(&mut self) -> Option<SubjectMetrics> {
        let (kind, id, name) = (self.text()?, self.number()?, self.text()?);
        let figures = self.list(|it| Some((it.text()?, it.number()?)))?;
        Some(SubjectMetrics { kind, id, name, figures })
    }

    fn process(&mut self) -> Option<ProcessMetrics> {
        let (sum, body) = (self.number()?, self.bytes()?);
        let mut body = (checksum(body) == sum).then_some(Decoder(body))?;
        let (pid, program, time_ms) = (body.number()? as u32, body.text()?, body.number()?);
        Some(ProcessMetrics { pid, program, time_ms, subjects: body.list(Decoder::subject)? })
    }
}

impl ProcessMetrics {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let (mut file, mut body) = (Encoder::default(), Encoder::default());
        body.number(self.pid.into()).bytes(&self.program).number(self.time_ms);
        body.number(self.subjects.len() as u64);
        for SubjectMetrics { kind, id, name, figures } in &self.subjects {
            body.bytes(kind).number(*id).bytes(name).number(figures.len() as u64);
            figures.iter().for_each(|(name, value)| _ = body.bytes(name).number(*value));
        }
        file.number(FORMAT).number(checksum(&body.0)).bytes(body.0);
        file.0
    }

    /// What follows the body is left over from a longer one, and is ignored.
    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, Illegible> {
        let mut file = Decoder(bytes);
        match file.number() {
            Some(FORMAT) => file.process().ok_or(Illegible::Torn),
            Some(2..256) => Err(Illegible::Newer),
            _ => Err(Illegible::Torn),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> ProcessMetrics {
        let figures = vec![("n".into(), 7)];
        let pool = SubjectMetrics { kind: "pool".into(), id: 9, name: "é\n".into(), figures };
        ProcessMetrics { pid: 3, program: "p".into(), time_ms: 5, subjects: vec![pool] }
    }

    /// The command and the process may be of different releases.
    #[test]
    fn the_format_stays() {
        let number = |number: u64| number.to_le_bytes().to_vec();
        let text = |text: &str| [number(text.len() as u64), text.into()].concat();
        let process = [number(3), text("p"), number(5), number(1)].concat();
        let pool = [text("pool"), number(9), text("é\n"), number(1), text("n"), number(7)];
        let body = [process, pool.concat()].concat();
        let file = [number(1), number(checksum(&body)), number(body.len() as u64), body].concat();
        assert_eq!(checksum(b"a"), 0xaf63_dc4c_8601_ec8c);
        assert_eq!(example().to_bytes(), file);
        assert_eq!(ProcessMetrics::from_bytes(&[file, vec![1; 9]].concat()), Ok(example()));
    }

    #[test]
    fn every_cut_and_every_wrong_bit_is_noticed() {
        let whole = example().to_bytes();
        for at in 0..whole.len() {
            assert_eq!(ProcessMetrics::from_bytes(&whole[..at]), Err(Illegible::Torn));
            for bit in 0..8 {
                let mut bytes = whole.clone();
                bytes[at] ^= 1 << bit;
                let why = if at == 0 && bit > 0 { Illegible::Newer } else { Illegible::Torn };
                assert_eq!(ProcessMetrics::from_bytes(&bytes), Err(why));
            }
        }
    }
}
