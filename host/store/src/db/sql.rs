//! A statement and its values.

/// A statement with a `?` for each value. Its text may name constants in braces.
macro_rules! sql {
    ($text:literal $(, $value:expr)* $(,)?) => {
        $crate::db::Sql { text: format!($text), values: $crate::db::values![$($value),*].into() }
    };
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { [$($crate::db::Value::from($value)),*] };
}

pub(crate) use {sql, values};

#[derive(Clone)]
pub(crate) struct Sql<'a> {
    pub text: String,
    pub values: Vec<Value<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Int(i64),
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
}

impl<'a> Sql<'a> {
    /// `IN (…)`, which nothing is if there are no values.
    pub fn among(values: impl IntoIterator<Item = impl Into<Value<'a>>>) -> Self {
        let values: Vec<_> = values.into_iter().map(Into::into).collect();
        let list =
            if values.is_empty() { "NULL".to_owned() } else { vec!["?"; values.len()].join(",") };
        Self { text: format!("IN ({list})"), values }
    }

    pub fn and(mut self, more: impl Into<Option<Self>>) -> Self {
        if let Some(more) = more.into() {
            self.text = format!("{} {}", self.text, more.text);
            self.values.extend(more.values);
        }
        self
    }
}

impl Value<'_> {
    pub fn size(&self) -> usize {
        match self {
            Self::Int(_) => 8,
            Self::Text(text) => text.map_or(0, str::len),
            Self::Bytes(bytes) => bytes.len(),
        }
    }
}

macro_rules! convert {
    ($($from:ty => |$value:ident| $into:expr;)*) => {$(
        impl<'a> From<$from> for Value<'a> {
            fn from($value: $from) -> Self {
                $into
            }
        }
    )*};
}

convert! {
    i64 => |number| Self::Int(number);
    u32 => |number| Self::Int(number.into());
    bool => |flag| Self::Int(flag.into());
    &'a str => |text| Self::Text(Some(text));
    &'a String => |text| Self::Text(Some(text));
    &'a std::sync::Arc<str> => |text| Self::Text(Some(text));
    &'a Option<String> => |text| Self::Text(text.as_deref());
    &'a [u8] => |bytes| Self::Bytes(bytes);
}
