SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
CREATE SCHEMA treadle_index_vector;
CREATE EXTENSION IF NOT EXISTS vector WITH SCHEMA public;
CREATE TABLE treadle_index_vector.chunks (
    id bigint NOT NULL,
    filterable jsonb NOT NULL,
    node_id text NOT NULL,
    document text,
    metadata text NOT NULL,
    other_fields text NOT NULL,
    text text NOT NULL
);
CREATE TABLE treadle_index_vector.documents (
    id text NOT NULL,
    hash text NOT NULL,
    file text,
    at bigint NOT NULL
);
CREATE SEQUENCE treadle_index_vector.documents_at_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE treadle_index_vector.documents_at_seq OWNED BY treadle_index_vector.documents.at;
CREATE TABLE treadle_index_vector.files (
    name text NOT NULL,
    stamp text NOT NULL,
    hash text NOT NULL,
    reason text
);
CREATE TABLE treadle_index_vector.keywords (
    chunk bigint NOT NULL,
    length integer NOT NULL,
    terms text NOT NULL COLLATE pg_catalog."C"
)
WITH (toast_tuple_target='8160');
CREATE TABLE treadle_index_vector.treadle_index (
    format integer NOT NULL,
    model text,
    dimensions integer NOT NULL
);
CREATE TABLE treadle_index_vector.vectors (
    chunk bigint NOT NULL,
    part integer NOT NULL,
    hash text,
    data public.vector
)
WITH (toast_tuple_target='8160');
ALTER TABLE ONLY treadle_index_vector.documents ALTER COLUMN at SET DEFAULT nextval('treadle_index_vector.documents_at_seq'::regclass);
INSERT INTO treadle_index_vector.chunks VALUES (1, '{"file": "coast.md", "page": null, "title": "coast", "file_name": "coast.md", "file_path": "/notes/coast.md"}', '9ae5e6d3-c05c-4b8e-9c50-cc68c1a7ed2b', '9de635ff-ef22-5404-8bfa-a25c2f4f9a1a', '{"file": "coast.md", "page": null, "title": "coast", "file_name": "coast.md", "file_path": "/notes/coast.md"}', '{"start_char_idx":0,"end_char_idx":22,"excluded_embed_metadata_keys":["title"]}', 'The lighthouse is red.');
INSERT INTO treadle_index_vector.chunks VALUES (2, '{"file": "hive.md", "page": null, "title": "hive", "file_name": "hive.md", "file_path": "/notes/hive.md"}', '190c0fe9-bb1d-484b-913d-ce8d161493e2', '70fe6857-8ce0-51f5-86b4-60b7c2f2bf75', '{"file": "hive.md", "page": null, "title": "hive", "file_name": "hive.md", "file_path": "/notes/hive.md"}', '{"start_char_idx":0,"end_char_idx":24,"excluded_embed_metadata_keys":["title"]}', 'Bees keep the hive warm.');
INSERT INTO treadle_index_vector.documents VALUES ('9de635ff-ef22-5404-8bfa-a25c2f4f9a1a', '8ea2b47e0918233a66b3ebbdba46f721 31c83145d84b0ae0', 'coast.md', 1);
INSERT INTO treadle_index_vector.documents VALUES ('70fe6857-8ce0-51f5-86b4-60b7c2f2bf75', 'e38800b0c975dc7b8df1dd7272973241 31c83145d84b0ae0', 'hive.md', 2);
INSERT INTO treadle_index_vector.files VALUES ('coast.md', '22 1798538487786531158 1798538487786531158 31c83145d84b0ae0', '8bf36f05969e2f57e6c248997dee58502426d80f7b1e0d6c0e0a3b369159255f 31c83145d84b0ae0', NULL);
INSERT INTO treadle_index_vector.files VALUES ('hive.md', '24 1798538487786617739 1798538487786617739 31c83145d84b0ae0', '29464f76cdd3124dd6415787f7aa4a52560bdfda04846b98120a601d70c8a060 31c83145d84b0ae0', NULL);
INSERT INTO treadle_index_vector.keywords VALUES (1, 6, ' coast  md  |  the  lighthous  is  red ');
INSERT INTO treadle_index_vector.keywords VALUES (2, 7, ' hive  md  |  bee  keep  the  hive  warm ');
INSERT INTO treadle_index_vector.treadle_index VALUES (1, 'mock-8', 8);
INSERT INTO treadle_index_vector.vectors VALUES (1, 0, '5bdcf065803c9e68a993fb26d9aaa8f9', '[0.40824828,0,0,0,0,0,0.40824828,0.81649655]');
INSERT INTO treadle_index_vector.vectors VALUES (2, 0, '723c83d893aa39d599ea5dea6f7757b5', '[0.3779645,0,0,0.755929,0,0,0.3779645,0.3779645]');
SELECT pg_catalog.setval('treadle_index_vector.documents_at_seq', 2, true);
ALTER TABLE ONLY treadle_index_vector.chunks
    ADD CONSTRAINT chunks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY treadle_index_vector.documents
    ADD CONSTRAINT documents_pkey PRIMARY KEY (at);
ALTER TABLE ONLY treadle_index_vector.keywords
    ADD CONSTRAINT keywords_pkey PRIMARY KEY (chunk);
ALTER TABLE ONLY treadle_index_vector.vectors
    ADD CONSTRAINT vectors_pkey PRIMARY KEY (chunk, part);
CREATE INDEX chunks_document_idx ON treadle_index_vector.chunks USING hash (document);
CREATE INDEX chunks_node_id_idx ON treadle_index_vector.chunks USING hash (node_id);
CREATE INDEX documents_file_idx ON treadle_index_vector.documents USING hash (file);
CREATE INDEX documents_id_idx ON treadle_index_vector.documents USING hash (id);
CREATE INDEX files_name_idx ON treadle_index_vector.files USING hash (name);
CREATE INDEX keywords_string_to_array_idx ON treadle_index_vector.keywords USING gin (string_to_array(TRIM(BOTH FROM terms), '  '::text)) WITH (gin_pending_list_limit='1024');
CREATE INDEX vectors_hash_idx ON treadle_index_vector.vectors USING hash (hash);
