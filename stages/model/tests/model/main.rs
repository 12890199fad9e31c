mod scheduling;
mod settings;
mod summary;
mod uri;
