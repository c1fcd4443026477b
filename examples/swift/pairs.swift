// Two rounds of tasks with two inputs and one output each; the second feeds on the first.
// It reads in/0 to in/9, and writes out/first-I and out/second-I for each I below -width.
type file;

app (file joined) concatenate(file left, file right) {
    cat filename(left) filename(right) stdout=filename(joined);
}

int width = toInt(arg("width", "10"));
file inputs[];
file first[];

foreach i in [0:9] {
    file input <single_file_mapper; file=strcat("in/", i)>;
    inputs[i] = input;
}

foreach i in [0:width - 1] {
    file one <single_file_mapper; file=strcat("out/first-", i)>;
    file two <single_file_mapper; file=strcat("out/second-", i)>;
    one = concatenate(inputs[i %% 10], inputs[(i + 1) %% 10]);
    first[i] = one;
    two = concatenate(first[i], first[(i + 1) %% width]);
}
